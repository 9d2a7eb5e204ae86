"""The seven methods that the DSBGM paper compares with, none of which reads a signed graph."""
