//! Writing small models.

use kernite_onnx::proto::{
    AttributeProto, GraphProto, Message, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto,
};
use kernite_onnx::{Array, Device, ModelFile, Precision, Session};
use testkit::Random;

pub struct Builder {
    pub graph: GraphProto,
    pub feeds: Vec<(String, Array)>,
    pub random: Random,
}

pub fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

pub fn floats(random: &mut Random, sizes: &[usize]) -> Array {
    Array::from_vec(sizes, (0..sizes.iter().product()).map(|_| random.real(-1.0, 1.0) as f32).collect()).unwrap()
}

pub fn list(values: &[i64]) -> Array {
    Array::from_vec(&[values.len()], values.to_vec()).unwrap()
}

pub fn int(name: &str, value: i64) -> AttributeProto {
    AttributeProto::from_int(name, value)
}

pub fn ints(name: &str, values: &[i64]) -> AttributeProto {
    AttributeProto::from_ints(name, values)
}

#[track_caller]
pub fn assert_close(got: &Array, right: &Array, tolerance: f32, context: &str) {
    assert_eq!(got.sizes(), right.sizes(), "{context}");
    let (got, right) = (got.elements::<f32>().unwrap(), right.elements::<f32>().unwrap());
    let scale = right.iter().fold(1.0, |most: f32, value| most.max(value.abs()));
    let worst =
        got.iter().zip(&*right).find(|(got, right)| (*got - *right).abs().total_cmp(&(tolerance * scale)).is_gt());
    assert_eq!(worst, None, "{context}");
}

impl Builder {
    pub fn new(seed: u64) -> Self {
        Self { graph: GraphProto::default(), feeds: Vec::new(), random: Random::new(seed) }
    }

    /// An input of any shape, with the array that runs give it.
    pub fn given(&mut self, array: Array) -> String {
        let name = format!("input{}", self.feeds.len());
        self.graph.input.push(ValueInfoProto::tensor(&name, array.element_type(), None));
        self.feeds.push((name.clone(), array));
        name
    }

    pub fn input(&mut self, sizes: &[usize]) -> String {
        let array = floats(&mut self.random, sizes);
        self.given(array)
    }

    pub fn constant(&mut self, array: &Array) -> String {
        let name = format!("constant{}", self.graph.initializer.len());
        self.graph.initializer.push(TensorProto::from_array(&name, array));
        name
    }

    pub fn weight(&mut self, sizes: &[usize]) -> String {
        let array = floats(&mut self.random, sizes);
        self.constant(&array)
    }

    pub fn number(&mut self, value: f32) -> String {
        self.constant(&Array::from_vec(&[], vec![value]).unwrap())
    }

    pub fn list(&mut self, values: &[i64]) -> String {
        self.constant(&list(values))
    }

    pub fn node(&mut self, operator: &str, inputs: &[&str], attributes: &[AttributeProto]) -> String {
        let name = format!("value{}", self.graph.node.len());
        self.graph.node.push(NodeProto::new(operator, inputs, &[&name], attributes.to_vec()));
        name
    }

    /// A node of `x` and a number.
    pub fn with_number(&mut self, operator: &str, x: &str, value: f32) -> String {
        let number = self.number(value);
        self.node(operator, &[x, &number], &[])
    }

    /// A node of `x` and a list of integers.
    pub fn with_list(&mut self, operator: &str, x: &str, values: &[i64]) -> String {
        let list = self.list(values);
        self.node(operator, &[x, &list], &[])
    }

    pub fn bytes(&self, outputs: &[&str]) -> Vec<u8> {
        let output = outputs.iter().map(|&name| ValueInfoProto { name: name.into(), ..Default::default() }).collect();
        let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: 21 }];
        let graph = Some(GraphProto { output, ..self.graph.clone() });
        ModelProto { ir_version: 10, graph, opset_import, ..Default::default() }.encode_to_vec()
    }

    pub fn session(&self, device: &Device, precision: Precision, outputs: &[&str]) -> Session {
        Session::new(device, ModelFile::from_bytes(self.bytes(outputs)).unwrap(), precision).unwrap()
    }

    /// The value of `output` when each node runs by itself on the CPU, where nothing can be fused or seen another way.
    pub fn one_by_one(&self, output: &str) -> Array {
        let mut values = self.feeds.clone();
        for node in &self.graph.node {
            let feeds = Vec::from_iter(values.iter().filter(|(name, _)| node.input.contains(name)).cloned());
            let input = feeds.iter().map(|(name, it)| ValueInfoProto::tensor(name, it.element_type(), None)).collect();
            let graph = GraphProto { node: vec![node.clone()], input, ..self.graph.clone() };
            let session = Self { graph, ..Self::new(0) }.session(&cpu(), Precision::F32, &[&node.output[0]]);
            values.push((node.output[0].clone(), session.run(feeds).unwrap().remove(0)));
        }
        values.into_iter().find(|(name, _)| name == output).unwrap().1
    }

    /// Checks the whole against its nodes one by one, on each device, and gives the operators of the CPU's steps.
    #[track_caller]
    pub fn steps(&self, output: &str) -> Vec<String> {
        self.steps_on(testkit::devices(), output)
    }

    #[track_caller]
    pub fn steps_on(&self, devices: &[Device], output: &str) -> Vec<String> {
        let right = self.one_by_one(output);
        for device in devices {
            let got = self.session(device, Precision::F32, &[output]).run(self.feeds.clone()).unwrap();
            assert_close(&got[0], &right, 1e-4, device.name());
        }
        let steps = self.session(&cpu(), Precision::F32, &[output]).profile(self.feeds.clone()).unwrap();
        steps.into_iter().map(|step| step.operator).collect()
    }
}
