"""How well the agents learn (`learning`), and how fast beside other libraries (`speed`)."""
