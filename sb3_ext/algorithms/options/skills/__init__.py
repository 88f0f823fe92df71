"""Ready-made options for a robot arm and a block.

A model file holds only a set's name and its arguments. The model's networks were trained on the set's features and termination
conditions, so those must never change.
"""
