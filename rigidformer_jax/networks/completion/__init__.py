"""Shape completion: a body's whole surface, from the points that one depth camera sees."""
