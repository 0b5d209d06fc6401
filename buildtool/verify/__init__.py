"""Verification: proving that a candidate build gives the same logits, bit for bit, as its reference.

The two builds are called the arms of a check, and a row is the logits that a model outputs at one position.
A check makes a plan (`plan`), runs its cases on both arms (`execute`, `cases`, `runners`), compares their
rows (`compare`), measures which changed code ran (`measure_coverage`) and gives a verdict (`judge`).
The results are then stored (`storage`), explained (`explain`) and shown (`reporting`).
"""
