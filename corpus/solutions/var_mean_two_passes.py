"""The mean is a plain sum, so it is infinite where the reference's running mean turns into NaN."""


def run(x):
    mean = x.sum(1) / x.shape[1]
    return (x - mean[:, None]).square().sum(1) / (x.shape[1] - 1), mean
