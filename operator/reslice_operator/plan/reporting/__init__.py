"""Describes the decisions for people: the summary, Events and goodput, and when they are worth storing."""
