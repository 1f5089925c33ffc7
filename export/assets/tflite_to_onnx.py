"""Translates the TensorFlow Lite operators that MediaPipe's face networks use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import tflite
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

_DTYPES = {
    tflite.TensorType.FLOAT32: np.float32,
    tflite.TensorType.FLOAT16: np.float16,
    tflite.TensorType.INT32: np.int32,
}
_INDEX_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}
_OPSET_VERSION = 18


def convert_tflite_to_onnx(
    flatbuffer: bytes, input_range: tuple[float, float], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Convert a TFLite model to an ONNX model whose input `image` is a batch of 8-bit BGR images.

    `input_range` is the TFLite model's input values for black and white. `outputs`
    names the model's outputs, which are flattened.
    """
    return _GraphTranslator(flatbuffer).translate_graph(input_range, outputs)


class _GraphTranslator:
    """Translates operators in order. Feature maps are NHWC in TFLite and NCHW in ONNX."""

    def __init__(self, flatbuffer: bytes) -> None:
        self._model = tflite.Model.GetRootAsModel(flatbuffer, 0)
        self._graph = self._model.Subgraphs(0)
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[TensorProto] = []
        self._names_by_tensor: dict[int, str] = {}
        self._aliases: dict[int, int] = {}
        self._pending_pads: dict[int, list[int]] = {}

    def translate_graph(
        self, input_range: tuple[float, float], outputs: Sequence[str]
    ) -> onnx.ModelProto:
        image = self._graph.Inputs(0)
        planes = self._add_node("Transpose", "image", perm=[0, 3, 1, 2])
        values = self._add_node("Cast", planes, to=TensorProto.FLOAT)
        black, white = input_range
        self._input_gain = (white - black) / 255
        if black:
            values = self._add_node(
                "Add", values, self._add_initializer(np.float32(black / self._input_gain))
            )
        self._names_by_tensor[image] = self._input_name = values

        for index in range(self._graph.OperatorsLength()):
            operator = self._graph.Operators(index)
            code = self._model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode()
            self._translate_operator(tflite.opcode2name(code), operator)

        graph_outputs = []
        for name, tensor in zip(outputs, self._graph.OutputsAsNumpy(), strict=True):
            self._nodes.append(helper.make_node("Flatten", [self._names_by_tensor[tensor]], [name]))
            shape: list[str | int] = ["batch", int(np.prod(self._get_shape(tensor)))]
            graph_outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        graph_input = helper.make_tensor_value_info(
            "image", TensorProto.UINT8, ["batch", *self._get_shape(image)[1:]]
        )
        graph = helper.make_graph(
            self._nodes, "network", [graph_input], graph_outputs, self._initializers
        )
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", _OPSET_VERSION)], ir_version=9
        )

    def _translate_operator(self, kind: str, operator: Any) -> None:
        inputs = operator.InputsAsNumpy().tolist()
        output = operator.Outputs(0)
        if kind in ("DEQUANTIZE", "DENSIFY"):
            self._aliases[output] = inputs[0]
            return
        x = self._names_by_tensor[inputs[0]]
        shape = self._get_shape(inputs[0])
        match kind:
            case "CONV_2D":
                kernel = self._read_constant(inputs[1]).transpose(0, 3, 1, 2)
                y = self._add_convolution(
                    inputs, kernel, _read_options(operator, tflite.Conv2DOptions), 1
                )
            case "DEPTHWISE_CONV_2D":
                kernel = self._read_constant(inputs[1]).transpose(3, 0, 1, 2)
                options = _read_options(operator, tflite.DepthwiseConv2DOptions)
                y = self._add_convolution(inputs, kernel, options, len(kernel))
            case "ADD":
                y = self._add_node("Add", x, self._names_by_tensor[inputs[1]])
                y = self._add_fused_activation(y, _read_options(operator, tflite.AddOptions))
            case "RELU":
                y = self._add_node("Relu", x)
            case "PRELU":
                y = self._add_prelu(x, self._read_constant(inputs[1]).ravel())
            case "PAD":
                y = self._add_padding(x, shape[3], self._read_constant(inputs[1]), output)
            case "MAX_POOL_2D":
                pool = _read_options(operator, tflite.Pool2DOptions)
                size = [pool.FilterHeight(), pool.FilterWidth()]
                stride = [pool.StrideH()] * 2
                y = self._add_node("MaxPool", x, kernel_shape=size, strides=stride)
            case "RESIZE_BILINEAR":
                has_half_pixel_centres = _read_options(
                    operator, tflite.ResizeBilinearOptions
                ).HalfPixelCenters()
                scale = self._get_shape(output)[1] / shape[1]
                scales = self._add_initializer(np.array([1, 1, scale, scale], np.float32))
                mode = "half_pixel" if has_half_pixel_centres else "asymmetric"
                y = self._add_node(
                    "Resize", x, "", scales, mode="linear", coordinate_transformation_mode=mode
                )
            case "DEPTH_TO_SPACE":
                y = self._add_node(
                    "DepthToSpace", x, blocksize=self._get_shape(output)[1] // shape[1]
                )
            case "RESHAPE":
                y = self._add_node("Flatten", self._add_node("Transpose", x, perm=[0, 2, 3, 1]))
            case "CONCATENATION":
                y = self._add_node("Concat", *(self._names_by_tensor[i] for i in inputs), axis=1)
            case _:
                raise NotImplementedError(f"The TFLite operator {kind} is not supported.")
        self._names_by_tensor[output] = y

    def _add_convolution(
        self, inputs: list[int], kernel: NDArray[Any], options: Any, groups: int
    ) -> str:
        x = self._names_by_tensor[inputs[0]]
        if x == self._input_name:  # The first layer absorbs the scaling and the colour order.
            kernel = kernel[:, ::-1].astype(np.float32) * np.float32(self._input_gain)
        pads = self._pending_pads.get(inputs[0], [0, 0, 0, 0])
        if options.Padding() == tflite.Padding.SAME:
            side = self._get_shape(inputs[0])[1]
            stride = options.StrideH()
            total_padding = max(kernel.shape[2] - (side % stride or stride), 0)
            pads = [total_padding // 2] * 2 + [total_padding - total_padding // 2] * 2
        weights = (
            self._add_initializer(kernel),
            self._add_initializer(self._read_constant(inputs[2])),
        )
        strides = [options.StrideH(), options.StrideW()]
        y = self._add_node("Conv", x, *weights, strides=strides, pads=pads, group=groups)
        return self._add_fused_activation(y, options)

    def _add_fused_activation(self, x: str, options: Any) -> str:
        fused = options.FusedActivationFunction() == tflite.ActivationFunctionType.RELU
        return self._add_node("Relu", x) if fused else x

    def _add_prelu(self, x: str, slopes: NDArray[Any]) -> str:
        """Add PReLU as slope * x + (1 - slope) * relu(x), using depthwise convolutions.

        ONNX Runtime leaves its fast blocked layout for every PRelu, which triples the time.
        """
        kernel = slopes.astype(np.float32).reshape(-1, 1, 1, 1)
        linear_term = self._add_node("Conv", x, self._add_initializer(kernel), group=len(kernel))
        relu_term = self._add_node(
            "Conv", self._add_node("Relu", x), self._add_initializer(1 - kernel), group=len(kernel)
        )
        return self._add_node("Add", linear_term, relu_term)

    def _add_padding(self, x: str, channels: int, pads: NDArray[Any], output: int) -> str:
        """Pad channels with a 1x1 convolution, which keeps ONNX Runtime's blocked layout.

        Spatial padding is deferred to the following convolution.
        """
        if pads[3].any():
            projection = np.eye(channels + pads[3, 1], channels, dtype=np.float16)
            return self._add_node("Conv", x, self._add_initializer(projection[..., None, None]))
        self._pending_pads[output] = pads[1:3].T.ravel().tolist()
        return x

    def _read_constant(self, index: int) -> NDArray[Any]:
        while index in self._aliases:
            index = self._aliases[index]
        tensor = self._graph.Tensors(index)
        values = self._model.Buffers(tensor.Buffer()).DataAsNumpy().view(_DTYPES[tensor.Type()])
        if tensor.Sparsity() is not None:
            return _expand_sparse_weights(values, tensor.Sparsity(), self._get_shape(index))
        return np.asarray(values).reshape(self._get_shape(index))

    def _get_shape(self, index: int) -> list[int]:
        return list(self._graph.Tensors(index).ShapeAsNumpy().tolist())

    def _add_initializer(self, values: Any) -> str:
        """Store `values` in the graph and return their name. float16 is cast at load time."""
        name = f"w{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(np.asarray(values), name))
        is_half_precision = values.dtype == np.float16
        return self._add_node("Cast", name, to=TensorProto.FLOAT) if is_half_precision else name

    def _add_node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"t{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name


def _read_options(operator: Any, options_class: Any) -> Any:
    return _read_table(operator.BuiltinOptions(), options_class)


def _read_table(table: Any, reader_class: Any) -> Any:
    reader = reader_class()
    reader.Init(table.Bytes, table.Pos)
    return reader


def _expand_sparse_weights(values: NDArray[Any], sparsity: Any, shape: list[int]) -> NDArray[Any]:
    """Expand weights whose last axis is stored as compressed sparse rows."""
    last_axis = sparsity.DimMetadata(len(shape) - 1)
    row_starts = _read_table(
        last_axis.ArraySegments(), _INDEX_VECTORS[last_axis.ArraySegmentsType()]
    )
    columns = _read_table(last_axis.ArrayIndices(), _INDEX_VECTORS[last_axis.ArrayIndicesType()])
    row_lengths = np.diff(row_starts.ValuesAsNumpy().astype(int))
    dense = np.zeros((len(row_lengths), shape[-1]), values.dtype)
    dense[np.repeat(np.arange(len(row_lengths)), row_lengths), columns.ValuesAsNumpy()] = values
    return dense.reshape(shape)
