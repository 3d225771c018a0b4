"""`burnish bench`: a folder of problems against best PyTorch, optimised by Burnish or solved by someone else."""
