"""Searches over patches and over commits for the one that changed the bits, broke a case or cost speed."""
