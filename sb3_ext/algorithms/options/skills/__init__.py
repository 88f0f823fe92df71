"""Ready-made options for a robot arm and a block.

A model file holds only a set's name and its arguments. Its networks were trained on the set's features and end tests, so those
must never change.
"""
