"""Deadlines, futures, and the one pool from which every helper thread comes."""
