"""The parts that plug into the episode loop: context policy, rollback, skills, prompts, processors and sub-agents."""
