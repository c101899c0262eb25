"""The methods: LightningModules that are complete under a plain Trainer."""
