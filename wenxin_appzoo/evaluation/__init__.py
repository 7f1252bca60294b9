"""Scoring replies, and how sure a score is. It needs no Paddle."""
