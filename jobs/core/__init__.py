"""What every job stands on: settings, context, runner, results, statistics and splits."""
