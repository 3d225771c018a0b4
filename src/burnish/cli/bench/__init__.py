"""`burnish bench`: a folder of problems against best PyTorch."""
