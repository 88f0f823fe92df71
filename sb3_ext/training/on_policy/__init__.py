"""The on-policy loop: one collector, a learner for each policy, update rules and back ends."""
