"""A recurrent controller over options, trained by A3C."""
