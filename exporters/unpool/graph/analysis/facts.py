from unpool.graph.shapes import ShapeAnalysis


class Facts(ShapeAnalysis):
    agree = ShapeAnalysis.equal
