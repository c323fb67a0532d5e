"""Chest X-ray reports: findings, thinking and an impression."""
