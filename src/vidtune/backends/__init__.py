"""How a model is spread over devices and stepped, behind one interface."""
