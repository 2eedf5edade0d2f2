"""The pure intermediate representation. It knows no layer, no mask and no machine."""
