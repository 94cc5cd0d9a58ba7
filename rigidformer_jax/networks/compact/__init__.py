"""The compact network: contact geometry in, learned impulses out. It is not the paper's network.

Lengths are metres and time is counted in steps, so a velocity is metres per step. C counts a body's contacts.
"""
