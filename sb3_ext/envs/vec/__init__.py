"""Stepping many envs, and preparing their observations."""
