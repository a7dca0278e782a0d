"""Resumable batch jobs and their outputs."""
