"""The paper's network. Shapes use the letters of `world/layout.py`; H is heads and d the width of one."""
