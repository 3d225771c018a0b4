"""A CUDA graph for each shape, whose result is copied out of the graph's memory."""

import iterated_copy
import torch


class ModelNew(iterated_copy.ModelNew):
    def __init__(self, steps):
        super().__init__(steps)
        self.graphs = {}

    def forward(self, x):
        if x.shape not in self.graphs:
            graph, given = torch.cuda.CUDAGraph(), x.clone()
            super().forward(given)  # loads the kernels, which a capture may not do
            with torch.cuda.graph(graph):
                result = super().forward(given)
            self.graphs[x.shape] = graph, given, result
        graph, given, result = self.graphs[x.shape]
        given.copy_(x)
        graph.replay()
        return result.clone()
