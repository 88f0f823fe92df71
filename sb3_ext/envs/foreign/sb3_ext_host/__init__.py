"""The code that hosts simulators under another Python, which imports it as a top-level package.

It must run on Python 3.7 with any NumPy, use relative imports, and import nothing else from sb3_ext. The long package name
avoids clashes with the user's modules.
"""
