"""Sketch Tokens contours (Lim, Zitnick and Dollár 2013), and the BSDS boundary benchmark."""
