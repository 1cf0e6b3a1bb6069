"""Conversion of user inputs to validated blocks of rows."""
