"""One chain of additions to an output, which starts at the bias."""

from _native import launch
from torch import nn

SOURCE = """
KERNEL convolve(const float* x, const float* weight, const float* bias, float* y,
                int batch, int channels, int height, int width, int filters) {
    int rows = height - 2, columns = width - 2;
    FOR_EACH(i, batch * filters * rows * columns) {
        int plane = i / (rows * columns), filter = plane % filters;
        const float* corner = x + (plane / filters * channels * height + i / columns % rows) * width + i % columns;
        float total = bias[filter];
        for (int down = 0; down < 3; down++)
            for (int across = 0; across < 3; across++)
                for (int channel = 0; channel < channels; channel++)
                    total += corner[(channel * height + down) * width + across]
                        * weight[(filter * channels + channel) * 9 + down * 3 + across];
        y[i] = total;
    }
}
"""


class ModelNew(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.convolution = nn.Conv2d(channels, filters, 3)

    def forward(self, x):
        weight, bias = self.convolution.weight, self.convolution.bias
        y = x.new_empty(len(x), len(weight), x.shape[2] - 2, x.shape[3] - 2)
        launch(SOURCE, "convolve", x.contiguous(), weight, bias, y, *x.shape, len(weight))
        return y
