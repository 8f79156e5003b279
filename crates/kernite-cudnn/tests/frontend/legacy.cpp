// Convolves through the frontend's legacy builders, in the orders in which PyTorch and XLA call them.

#include <cudnn_frontend.h>
#include <cudnn_frontend_find_plan.h>
#include <cudnn_frontend_get_plan.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <utility>

namespace fe = cudnn_frontend;
using Sizes = std::array<int64_t, 4>;

#define REQUIRE(condition) \
  if (!(condition)) std::printf("line %d: %s is false\n", __LINE__, #condition), std::exit(1)

cudnnHandle_t handle;
int checked;

struct Image {
  Sizes sizes, strides;
  std::vector<float> values;

  Image(Sizes s, bool channels_last) : sizes(s), values(s[0] * s[1] * s[2] * s[3]) {
    static std::minstd_rand random;
    strides = channels_last ? Sizes{s[1] * s[2] * s[3], 1, s[3] * s[1], s[1]}
                            : Sizes{s[1] * s[2] * s[3], s[2] * s[3], s[3], 1};
    for (float& value : values) value = random() % 33 / 8.f - 2;
  }

  float& at(int64_t n, int64_t c, int64_t h, int64_t w) {
    return values[n * strides[0] + c * strides[1] + h * strides[2] + w * strides[3]];
  }

  fe::Tensor tensor(int64_t id, bool is_virtual = false) const {
    fe::TensorBuilder builder;
    builder.setDim(4, sizes.data()).setStride(4, strides.data()).setId(id).setAlignment(4);
    return builder.setDataType(CUDNN_DATA_FLOAT).setVectorCountAndDimension(1, -1).setVirtual(is_virtual).build();
  }
};

void expect_near(const Image& got, const Image& right) {
  for (size_t i = 0; i < got.values.size(); ++i) REQUIRE(std::abs(got.values[i] - right.values[i]) < 2e-3);
  ++checked;
}

const cudnnBackendDescriptorType_t PASSES[] = {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                                               CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                                               CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR};

// A 3x3 layer on 9x9 pixels with a padding of 1. Pass number `i` writes `images[i]`.
struct Layer {
  int64_t stride, groups;
  std::array<Image, 3> images;

  Layer(int64_t stride, int64_t groups, bool last)
      : stride(stride),
        groups(groups),
        images{Image({2, 8, 9, 9}, last), Image({16, 8 / groups, 3, 3}, last),
               Image({2, 16, 8 / stride + 1, 8 / stride + 1}, last)} {}

  Image right(int pass) const {
    auto all = images;
    auto& [x, w, y] = all;
    std::fill(all[pass].values.begin(), all[pass].values.end(), 0);
    const int64_t side = y.sizes[2], channels = w.sizes[1];
    for (int64_t i = 0; i < (int64_t)y.values.size() * channels * 9; ++i) {
      int64_t rest = i;
      const auto next = [&](int64_t size) { return std::exchange(rest, rest / size) % size; };
      const int64_t s = next(3), r = next(3), c = next(channels), q = next(side), p = next(side), k = next(16);
      const int64_t row = p * stride + r - 1, column = q * stride + s - 1;
      if (row < 0 || row > 8 || column < 0 || column > 8) continue;
      float* three[] = {&x.at(rest, k * groups / 16 * channels + c, row, column), &w.at(k, c, r, s),
                        &y.at(rest, k, p, q)};
      *three[pass] += *three[(pass + 1) % 3] * *three[(pass + 2) % 3];
    }
    return all[pass];
  }

  fe::Operation operation(int pass, const fe::Tensor& y) const {
    const int64_t ones[] = {1, 1}, strides[] = {stride, stride};
    fe::ConvDescBuilder conv;
    conv.setComputeType(CUDNN_DATA_FLOAT).setMathMode(CUDNN_CROSS_CORRELATION).setSpatialDimCount(2);
    conv.setSpatialStride(2, strides).setPrePadding(2, ones).setPostPadding(2, ones).setDilation(2, ones);
    fe::OperationBuilder builder(PASSES[pass]);
    return builder.setxDesc(images[0].tensor('x'))
        .setyDesc(y)
        .setwDesc(images[1].tensor('w'))
        .setcDesc(conv.build())
        .build();
  }

  fe::OperationGraph graph(int pass) const { return graph_of({operation(pass, images[2].tensor('y'))}); }

  static fe::OperationGraph graph_of(std::initializer_list<fe::Operation> operations) {
    std::vector<const fe::Operation*> pointers;
    for (const auto& operation : operations) pointers.push_back(&operation);
    return fe::OperationGraphBuilder().setHandle(handle).setOperationGraph(pointers.size(), pointers.data()).build();
  }

  fe::VariantPack pack(void* workspace, float* z = nullptr, float* bias = nullptr) {
    void* pointers[] = {images[0].values.data(), images[1].values.data(), images[2].values.data(), z, bias};
    const int64_t ids[] = {'x', 'w', 'y', 'z', 'b'}, count = z ? 5 : 3;
    return fe::VariantPackBuilder()
        .setWorkspacePointer(workspace)
        .setDataPointers(count, pointers)
        .setUids(count, ids)
        .build();
  }

  void run(const fe::ExecutionPlan& plan, float* z = nullptr, float* bias = nullptr) {
    std::vector<char> workspace(plan.getWorkspaceSize());
    const auto variant = pack(workspace.empty() ? nullptr : workspace.data(), z, bias);
    REQUIRE(cudnnBackendExecute(handle, plan.get_raw_desc(), variant.get_raw_desc()) == CUDNN_STATUS_SUCCESS);
  }

  void check(int pass, const fe::ExecutionPlan& plan) {
    Layer copy = *this;
    std::fill(copy.images[pass].values.begin(), copy.images[pass].values.end(), NAN);
    copy.run(plan);
    expect_near(copy.images[pass], right(pass));
  }
};

// What both clients drop in deterministic mode with TF32 off.
bool is_dropped(cudnnBackendDescriptor_t config) {
  return fe::hasNumericalNote<CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC>(config) ||
         fe::hasNumericalNote<CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS>(config) ||
         fe::hasNumericalNote<CUDNN_NUMERICAL_NOTE_TENSOR_CORE>(config);
}

fe::EngineConfigList kept(fe::EngineConfigList& all) {
  fe::EngineConfigList some;
  fe::filter(all, some, is_dropped);
  REQUIRE(!some.empty());
  return some;
}

fe::EngineConfigList instant(fe::OperationGraph& graph) {
  auto heuristics = fe::EngineHeuristicsBuilder().setOperationGraph(graph).setHeurMode(CUDNN_HEUR_MODE_INSTANT).build();
  return kept(heuristics.getEngineConfig(heuristics.getEngineConfigCount()));
}

// The graph, its tensors and the heuristics are gone before the plan is built.
fe::ExecutionPlan first_plan(std::function<fe::OperationGraph()> build) {
  fe::EngineConfigList configs;
  std::string tag;
  {
    auto graph = build();
    configs = instant(graph), tag = graph.getTag();
  }
  return fe::ExecutionPlanBuilder().setHandle(handle).setEngineConfig(configs[0], tag).build();
}

void as_pytorch(Layer layer, int pass) {
  layer.check(pass, first_plan([&] { return layer.graph(pass); }));

  const auto fallback = [&](fe::OperationGraph& graph) {
    auto list = fe::EngineFallbackListBuilder().setOperationGraph(graph).setOperation(PASSES[pass]).build();
    return kept(list.getFallbackList());
  };
  const fe::GeneratorSource sources[] = {instant, fallback};
  auto graph = layer.graph(pass);
  auto plans = fe::EngineConfigGenerator(2, sources).cudnnGetPlan(handle, graph, [](const auto&) { return false; });
  const size_t count = plans.size();
  int64_t largest = 1;
  for (const auto& plan : plans) largest = std::max(largest, plan.getWorkspaceSize());
  std::vector<char> workspace(largest);
  Layer timed = layer;
  using Sampling = fe::CudnnFindSamplingTechnique;
  plans = fe::time_sorted_plan<Sampling::CUDNN_FIND_SAMPLE_ONCE>(handle, std::move(plans), timed.pack(workspace.data()),
                                                                 10);
  // The stand-in's clock gives all the same time, and the frontend may keep only one of those.
  REQUIRE(count >= 2 && !plans.empty());
  for (const auto& plan : plans) layer.check(pass, plan);
}

// The one descriptor in an attribute, asked for in two calls.
fe::ManagedOpaqueDescriptor part(cudnnBackendDescriptor_t whole, cudnnBackendAttributeName_t name,
                                 cudnnBackendDescriptorType_t type) {
  int64_t count = -1;
  REQUIRE(!cudnnBackendGetAttribute(whole, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count, nullptr) && count == 1);
  auto result = fe::make_shared_backend_pointer(type);
  cudnnBackendDescriptor_t raw = result->get_backend_descriptor();
  REQUIRE(!cudnnBackendGetAttribute(whole, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, count, &count, &raw));
  return result;
}

// Builds every plan, keeps only its engine's index, and builds it again from that on a new graph.
void as_xla(Layer layer, int pass) {
  auto graph = layer.graph(pass);
  fe::EngineConfigList configs;
  fe::get_heuristics_list<2>({"heuristics_mode_b", "heuristics_mode_a"}, graph, is_dropped, configs, true);
  fe::get_heuristics_list<1>({"heuristics_fallback"}, graph, is_dropped, configs, true);
  REQUIRE(configs.size() >= 3);
  for (auto& config : configs) {
    const auto plan = fe::ExecutionPlanBuilder().setHandle(handle).setEngineConfig(config, graph.getTag()).build();
    const auto own =
        part(plan.get_raw_desc(), CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    const auto engine =
        part(own->get_backend_descriptor(), CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    int64_t index = -1, count = 0;
    REQUIRE(!cudnnBackendGetAttribute(engine->get_backend_descriptor(), CUDNN_ATTR_ENGINE_GLOBAL_INDEX,
                                      CUDNN_TYPE_INT64, 1, &count, &index));
    REQUIRE(index != 5 && index < graph.getEngineCount());

    auto again = layer.graph(pass);
    auto rebuilt = fe::EngineBuilder().setOperationGraph(again).setGlobalEngineIdx(index).build();
    REQUIRE(rebuilt.getSupportedKnobs().empty());
    const auto copy = fe::ExecutionPlanBuilder()
                          .setHandle(handle)
                          .setEngineConfig(fe::EngineConfigBuilder().setEngine(rebuilt).build())
                          .build();
    REQUIRE(copy.getTag() == plan.getTag() && copy.getWorkspaceSize() == plan.getWorkspaceSize());
    layer.check(pass, copy);
    layer.check(pass, fe::ExecutionPlanBuilder().setHandle(handle).loadFromJson(plan.getJsonRepresentation()));
  }
}

struct Activation {
  cudnnPointwiseMode_t mode;
  double ceiling, slope;

  float operator()(float x) const {
    if (mode == CUDNN_POINTWISE_ELU_FWD) return x > 0 ? x : std::expm1(x);
    return x > 0 ? std::min<double>(x, ceiling) : slope * x;
  }
};

// activation(alpha1 * conv + alpha2 * z + bias), where z may be y.
void fused(Layer layer, Activation activation, float alpha1, float alpha2, bool in_place) {
  Image &y = layer.images[2], z = y, bias({1, 16, 1, 1}, false), right = layer.right(2);
  const auto plan = first_plan([&] {
    const auto pointwise = [&](cudnnPointwiseMode_t mode, int64_t x, const fe::Tensor* b, const fe::Tensor& out,
                               float first = 1, float second = 1) {
      fe::PointWiseDescBuilder settings;
      settings.setMode(mode).setComputeType(CUDNN_DATA_FLOAT).setReluLowerClipSlope(activation.slope);
      if (std::isfinite(activation.ceiling)) settings.setReluUpperClip(activation.ceiling);
      fe::OperationBuilder builder(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
      if (b) builder.setbDesc(*b);
      return builder.setxDesc(y.tensor(x, true))
          .setyDesc(out)
          .setpwDesc(settings.build())
          .setAlpha(first)
          .setAlpha2(second)
          .build();
    };
    const auto residual = z.tensor('z'), channels = bias.tensor('b');
    return Layer::graph_of({layer.operation(2, y.tensor('C', true)),
                            pointwise(CUDNN_POINTWISE_ADD, 'C', &residual, y.tensor('A', true), alpha1, alpha2),
                            pointwise(CUDNN_POINTWISE_ADD, 'A', &channels, y.tensor('B', true)),
                            pointwise(activation.mode, 'B', nullptr, y.tensor('y'))});
  });
  for (size_t i = 0; i < right.values.size(); ++i) {
    const float sum = alpha1 * right.values[i] + alpha2 * z.values[i] + bias.values[i / y.strides[1] % 16];
    right.values[i] = activation(sum);
  }
  if (alpha2 == 0 || !in_place) std::fill(y.values.begin(), y.values.end(), NAN);
  layer.run(plan, (in_place ? y : z).values.data(), bias.values.data());
  expect_near(y, right);
}

int main() {
  REQUIRE(cudnnCreate(&handle) == CUDNN_STATUS_SUCCESS);
  const Activation relu{CUDNN_POINTWISE_RELU_FWD, INFINITY, 0};
  for (const Layer& layer : {Layer(1, 1, false), Layer(2, 2, true), Layer(1, 8, true)}) {
    for (int pass = 0; pass < 3; ++pass) as_pytorch(layer, pass), as_xla(layer, pass);
    fused(layer, relu, 1, 0, true);
    fused(layer, relu, 1, 0.5, false);
    fused(layer, relu, 0.25, 2, true);
    fused(layer, {CUDNN_POINTWISE_RELU_FWD, 6, 0}, 1, 1, false);
    fused(layer, {CUDNN_POINTWISE_RELU_FWD, INFINITY, 0.125}, 1, 1, false);
    fused(layer, {CUDNN_POINTWISE_ELU_FWD, INFINITY, 0}, 0.5, 0, false);
  }
  std::printf("%d results of the legacy builders are right\n", checked);
}
