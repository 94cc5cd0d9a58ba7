"""The released network. Shapes use the letters of `scene/layout.py`; H is heads and d the width of one."""
