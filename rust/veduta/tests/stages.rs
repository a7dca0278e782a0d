//! The constructors of stages and models, against plain reference arithmetic.

use serde_json::{Map, json};
use veduta::file::Document;
use veduta::ood::OodStatistics;
use veduta::{
    Answer, CalibrationParameters, Doubt, FeatureExtractor, HeadParameters, ImageView,
    OodParameters, Result, SceneModel, Stage, TrainingRecord,
};

const BLOCK_SIZE: usize = 256;
const CALIBRATION: CalibrationParameters = CalibrationParameters {
    inverse_temperature: 2.0,
    min_confidence: 0.0,
    min_structure: 0.1,
};

fn open_fixture(preset: &str) -> Document {
    let root = env!("CARGO_MANIFEST_DIR");
    Document::open(format!(
        "{root}/../../tests/compatibility/formats/1/{preset}.veduta"
    ))
    .unwrap()
}

/// A fitted extractor, on which the tests build their own heads.
struct Extractor {
    document: Document,
    feature_count: usize,
    encoder_count: usize,
}

impl Extractor {
    fn from_fixture(preset: &str) -> Self {
        let mut document = open_fixture(preset);
        document.content = document.content["stages"][0]["features"].take();
        let features =
            FeatureExtractor::new(&document.parse("").unwrap(), &document.tensors).unwrap();
        Self {
            document,
            feature_count: features.length(),
            encoder_count: features.encoders().count(),
        }
    }

    /// Builds a stage whose offsets are all 0.5 and whose OOD detector rejects nothing.
    fn build_stage(&self, weights: &[f32], biases: &[f32]) -> Result<Stage> {
        let offsets = vec![0.5; biases.len()];
        let thresholds: Vec<_> = (1..=biases.len())
            .map(|class| -1e6 * class as f32)
            .collect();
        let head = HeadParameters {
            weights,
            biases,
            offsets: Some(&offsets),
        };
        let statistics = OodStatistics {
            centres: &vec![0.0; self.encoder_count],
            spreads: &vec![1.0; self.encoder_count],
            score_spread: 0.1,
        };
        let ood = OodParameters {
            feature_mean: &vec![0.0; self.feature_count],
            detector: Some((statistics, &thresholds)),
        };
        Stage::new(&self.document, head, CALIBRATION, ood)
    }

    /// Builds a stage whose scores are `biases` + 0.5 for every photo.
    fn build_constant_stage(&self, biases: &[f32]) -> Stage {
        let weights = vec![0.0; biases.len() * self.feature_count];
        self.build_stage(&weights, biases).unwrap()
    }
}

fn generate_values(count: usize) -> Vec<f32> {
    (0..count).map(|index| (1.7 * index as f32).sin()).collect()
}

fn build_model(stages: Vec<Stage>) -> Result<SceneModel> {
    let classes = (0..stages[0].class_count()).map(|class| json!(class));
    let training = TrainingRecord {
        summary: Map::from_iter([("seed".into(), json!(3))]),
        digests: &[7; 32],
        labels: &[1, -1],
    };
    SceneModel::from_stages(classes.collect(), stages, training)
}

fn classify_stripes(model: &SceneModel) -> Answer {
    let pixels: Vec<_> = (0..96 * 96)
        .map(|index| (index / 12 % 2 * 150) as u8)
        .collect();
    let photo = model.prepare(ImageView::new(&pixels, 96, 96, 1).unwrap());
    model.classify(&photo.unwrap()).unwrap()
}

fn read_floats(model: &SceneModel, name: &str) -> Vec<f32> {
    let bytes = model.document().tensors.get(name).unwrap().bytes();
    bytemuck::cast_slice(bytes).to_vec()
}

#[track_caller]
fn assert_rejected<T>(result: Result<T>, expected: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn built_model_survives_saving_with_tensors_named_by_path() {
    let extractor = Extractor::from_fixture("fast");
    let weights = generate_values(2 * extractor.feature_count);
    let stage = extractor.build_stage(&weights, &[1.0, 2.0]).unwrap();
    let model = build_model(vec![stage]).unwrap();
    let document = Document::from_bytes(&model.document().to_bytes().unwrap()).unwrap();
    let loaded = SceneModel::from_document(&document).unwrap();
    assert_eq!(loaded.identity(), model.identity());
    assert_eq!(
        classify_stripes(&loaded).scores,
        classify_stripes(&model).scores
    );
    assert_eq!(read_floats(&loaded, "stages.0.head.weights"), weights);
    assert_eq!(
        document.content["stages"][0]["calibration"]["min_structure"],
        0.1
    );
    for name in document.tensors.0.keys() {
        let field = document
            .content
            .pointer(&format!("/{}", name.replace('.', "/")));
        assert_eq!(field, Some(&json!({"$tensor": name})));
    }
}

#[test]
fn quantise_head_rounds_ties_to_even_with_one_scale_per_block() {
    let extractor = Extractor::from_fixture("fast");
    let mut weights = generate_values(2 * extractor.feature_count);
    weights[..2 * BLOCK_SIZE].fill(0.0);
    weights[..6].copy_from_slice(&[-127.0, 0.5, 1.5, 2.5, -2.5, 2.6]);
    let stage = extractor.build_stage(&weights, &[0.0, 0.0]).unwrap();
    let quantised = stage.quantise_head().unwrap();
    let actual = quantised.weights();
    assert_eq!(actual[..6], [-127.0, 0.0, 2.0, 2.0, -2.0, 3.0]);
    assert_eq!(actual[BLOCK_SIZE..2 * BLOCK_SIZE], [0.0; BLOCK_SIZE]);
    for (actual, expected) in actual.iter().zip(&weights).skip(2 * BLOCK_SIZE) {
        assert!((actual - expected).abs() <= 0.5001 / 127.0);
    }
    assert_eq!(quantised.quantise_head().unwrap().weights(), actual);
    assert_eq!(stage.weights(), weights);
}

#[test]
fn centre_features_gives_the_mean_vector_the_original_biases() {
    let extractor = Extractor::from_fixture("fast");
    let weights = generate_values(2 * extractor.feature_count);
    let mean: Vec<_> = weights[..extractor.feature_count]
        .iter()
        .map(|weight| weight / 1e3)
        .collect();
    let stage = extractor.build_stage(&weights, &[1.0, 2.0]).unwrap();
    let centred = stage
        .quantise_head()
        .unwrap()
        .centre_features(&mean)
        .unwrap();
    let scores = centred.compute_scores(&[&mean]).unwrap();
    assert!(
        (scores[0] - 1.5).abs() < 1e-4 && (scores[1] - 2.5).abs() < 1e-4,
        "{scores:?}"
    );
}

#[test]
fn cascade_threshold_decides_which_stage_predicts() {
    let extractor = Extractor::from_fixture("fast");
    // Its confidence is 1 / (1 + exp(−2)) = 0.88.
    let first_stage = extractor.build_constant_stage(&[1.0, 0.0]);
    let final_stage = extractor.build_constant_stage(&[0.0, 1.0]);
    for (threshold, expected) in [(0.87, 0), (0.89, 1)] {
        let first_stage = first_stage.with_cascade_threshold(threshold).unwrap();
        let model = build_model(vec![first_stage, final_stage.clone()]).unwrap();
        let answer = classify_stripes(&model);
        assert_eq!((answer.stage, answer.class), (expected, expected));
    }
}

#[test]
fn background_and_unseen_classes_set_the_doubt() {
    let extractor = Extractor::from_fixture("fast");
    let stage = extractor.build_constant_stage(&[1.0, 0.0]);
    let zeros = vec![0.0; extractor.feature_count];
    for (stage, expected) in [
        (stage.with_background(&zeros, 1.4), None),
        (stage.with_background(&zeros, 1.6), Some(Doubt::NoClass)),
        (stage.with_unseen_classes(&[1]), None),
        (stage.with_unseen_classes(&[0]), Some(Doubt::UntaughtClass)),
    ] {
        let model = build_model(vec![stage.unwrap()]).unwrap();
        assert_eq!(classify_stripes(&model).doubt, expected);
    }
}

#[test]
fn expand_classes_moves_scores_thresholds_and_patches_and_adds_a_background() {
    let extractor = Extractor::from_fixture("default");
    let weights = generate_values(4 * extractor.feature_count);
    let float_stage = extractor
        .build_stage(&weights, &[0.0, 1.0, 2.0, 3.0])
        .unwrap();
    let list_patch_classes = |stage: &Stage| -> Vec<i32> {
        let mut encoders = stage.features().encoders();
        encoders
            .find_map(|(encoder, _)| encoder.describe_patches())
            .unwrap()
            .classes
            .to_vec()
    };
    for stage in [float_stage.quantise_head().unwrap(), float_stage] {
        let expanded = stage.expand_classes(&[0, 2, 4], 5, 0.9).unwrap();
        let expected: Vec<_> = list_patch_classes(&stage)
            .iter()
            .map(|class| 2 * class)
            .collect();
        assert_eq!(list_patch_classes(&expanded), expected);
        assert_eq!(expanded.calibration().min_confidence, 0.9);

        let scores = classify_stripes(&build_model(vec![stage.clone()]).unwrap()).scores;
        let model = build_model(vec![expanded]).unwrap();
        let expected = [scores[0], -100.0, scores[1], -100.0, scores[2]];
        assert_eq!(classify_stripes(&model).scores, expected);
        assert_eq!(
            read_floats(&model, "stages.0.novelty.floors"),
            [-1e6, 0.0, -2e6, 0.0, -3e6]
        );
        assert_eq!(
            read_floats(&model, "stages.0.background.weights"),
            stage.weights()[3 * extractor.feature_count..]
        );
        let bias = model.document().content["stages"][0]["background"]["bias"].as_f64();
        assert!((bias.unwrap() - (3.5 + 9f64.ln() / 2.0)).abs() < 1e-9);
    }
}

#[test]
fn with_stages_keeps_the_identity_and_shares_the_arrays() {
    let extractor = Extractor::from_fixture("fast");
    let stages = [[1.0, 0.0], [0.0, 1.0]].map(|biases| extractor.build_constant_stage(&biases));
    let model = build_model(stages.to_vec()).unwrap();
    let reduced = model.with_stages(model.stages()[1..].to_vec()).unwrap();
    assert_eq!(classify_stripes(&reduced).class, 1);
    assert_eq!(reduced.identity(), model.identity());
    assert_ne!(
        reduced.with_new_identity().unwrap().identity(),
        model.identity()
    );
    let get_address =
        |model: &SceneModel, name| model.document().tensors.get(name).unwrap().bytes().as_ptr();
    assert_eq!(
        get_address(&reduced, "stages.0.head.weights"),
        get_address(&model, "stages.1.head.weights")
    );
    assert!(
        reduced
            .document()
            .tensors
            .get("stages.1.head.weights")
            .is_err()
    );
    let restored = reduced.with_stages(stages.to_vec()).unwrap();
    assert_eq!(
        restored.document().to_bytes().unwrap(),
        model.document().to_bytes().unwrap()
    );
}

#[test]
fn constructors_reject_inconsistent_arguments() {
    let extractor = Extractor::from_fixture("default");
    let stage = extractor.build_constant_stage(&[0.0; 3]);
    let nan_weights = vec![f32::NAN; 3 * extractor.feature_count];
    assert_rejected(extractor.build_stage(&[0.0; 5], &[0.0; 3]), "5 weights");
    assert_rejected(extractor.build_stage(&nan_weights, &[0.0; 3]), "NaN");
    assert_rejected(stage.centre_features(&[0.0]), "feature_mean has 1 values");
    assert_rejected(stage.with_background(&[0.0], 0.0), "shape");
    assert_rejected(stage.with_unseen_classes(&[3]), "only 3 classes");
    assert_rejected(
        stage.expand_classes(&[0], 5, 0.9),
        "class_indices has 1 values",
    );
    assert_rejected(stage.expand_classes(&[0, 0, 1], 5, 0.9), "increasing");
    assert_rejected(
        stage.expand_classes(&[0, 1, 5], 5, 0.9),
        "less than class_count",
    );
    assert_rejected(
        stage.expand_classes(&[0, 1, 2], 5, 1.0),
        "min_confidence is 1",
    );
    // The fixture has patches of classes 0 and 1.
    let binary_stage = extractor.build_constant_stage(&[0.0; 2]);
    assert_rejected(
        binary_stage.expand_classes(&[0], 5, 0.9),
        "background class",
    );
    assert!(stage.with_cascade_threshold(f64::NAN).is_err());
    let wider_stage = extractor.build_constant_stage(&[0.0; 4]);
    assert_rejected(
        build_model(vec![stage.clone(), wider_stage]),
        "stage 1 has 4 classes",
    );
    assert_rejected(
        build_model(vec![stage]).unwrap().with_stages(vec![]),
        "needs stages",
    );
}
