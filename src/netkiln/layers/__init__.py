"""The built-in layers, a file for each family.

Annotations such as `Count` carry a field's check, so these files must not postpone them.
"""
