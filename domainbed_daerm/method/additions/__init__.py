"""Our changes to the paper's method, an object each. With a pretrained backbone, DAERM uses none of them."""
