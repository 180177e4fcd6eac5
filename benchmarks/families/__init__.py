"""Run each family that mmdeploy lists through its stock deploy config, and follow the advice."""
