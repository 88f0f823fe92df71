"""The code that hosts simulators under another Python, which imports it as a package of its own.

So it keeps to Python 3.7 and any NumPy, and imports its modules relatively and nothing else of ours. Its long name keeps it
apart from the user's modules.
"""
