"""Narrows a graph to float16, int8 or int4, as far as a tolerance allows.

`float16` and `integers` each list what they could narrow and measure any choice of it. `search`
makes the choice, and `report` says what came of it.
"""
