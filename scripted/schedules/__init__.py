"""The schedules that run inside a step."""
