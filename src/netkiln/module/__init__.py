"""The module system: `Layer`, `Scope`, nodes, the store of weights and recurrent state."""
