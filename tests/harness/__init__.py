"""Runs tests on real ranks under real launchers. `plugin` says how to mark one."""
