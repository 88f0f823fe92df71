"""Learning from demonstrations: their files, the discriminator and the losses."""
