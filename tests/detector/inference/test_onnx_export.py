import onnx
import onnxruntime
import pytest
import torch

from aro_detector.inference.onnx_export import exported


@pytest.mark.parametrize(("approximate", "fused"), [("none", "Gelu"), ("tanh", "FastGelu")])
def test_a_gelu_keeps_its_values_and_runs_as_one_operation(approximate, fused, tmp_path):
    model = torch.nn.Sequential(torch.nn.GELU(approximate), torch.nn.Softmax(1)).eval()
    images = torch.linspace(-6, 6, 96).view(2, 3, 4, 4)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session = onnxruntime.InferenceSession(exported(model, images).model_proto.SerializeToString(), options)
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"images": images.numpy()})[0]), model(images))
    assert [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node] == [fused, "Softmax"]
