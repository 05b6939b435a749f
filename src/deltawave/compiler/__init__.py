"""The kernel language, its IR, the targets that it compiles for, and a simulator that runs it lane by lane."""
