"""The descriptions behind `scriptoptim.schedules`: they check arguments and build scripted schedules."""
