"""Background concepts, from the occluded background model (Perina, Cristani and Murino 2010)."""
