"""Tests that need a `cuda` device, real or pretend."""
