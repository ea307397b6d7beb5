"""The command line. Modules here import torch only inside the command that needs it."""
