//! Fitted models from end to end, on the files that the first release wrote.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};
use veduta::file::{Document, Tensor};
use veduta::{
    Answer, Doubt, Error, Explanation, FeatureMap, ImageView, Networks, Photo, SceneModel,
};
use veduta_kernels::isa;

const WIDTH: usize = 120;
const HEIGHT: usize = 96;
const PRESETS: [&str; 7] = [
    "default",
    "fast",
    "patches",
    "concepts",
    "yang2016",
    "perina2010",
    "perina2010-svm",
];

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join(format!("../../tests/compatibility/formats/1/{name}"))
}

fn open_document(name: &str) -> Document {
    Document::open(get_fixture_path(&format!("{name}.veduta"))).unwrap()
}

fn load_model(document: &Document) -> SceneModel {
    SceneModel::from_document(document).unwrap()
}

/// Noisy bars, dots or rings, like the pictures that the fixtures learnt from.
fn generate_photo(index: usize) -> Vec<u8> {
    let tint = [[1.0, 0.8, 0.6], [0.6, 1.0, 0.7], [0.6, 0.7, 1.0]][index % 3];
    let wave = |position: f32| (position / (2.0 + 0.13 * index as f32)).sin();
    let pixel = |pixel_index: usize| {
        let (x, y) = ((pixel_index % WIDTH) as f32, (pixel_index / WIDTH) as f32);
        let pattern = [wave(x), wave(x) * wave(y), wave((x - 60.0).hypot(y - 50.0))][index % 3];
        let hash = ((pixel_index + index) as u32)
            .wrapping_mul(0x9E37_79B1)
            .rotate_left(13);
        let noise = hash.wrapping_mul(0x85EB_CA6B) as i32 as f32 / i32::MAX as f32;
        let grey = 70.0 + 90.0 * y / HEIGHT as f32 + 50.0 * pattern + 17.0 * noise;
        tint.map(|total| (total * grey) as u8)
    };
    (0..WIDTH * HEIGHT).flat_map(pixel).collect()
}

fn prepare_photo(model: &SceneModel, pixels: &[u8]) -> Photo {
    model
        .prepare(ImageView::new(pixels, WIDTH, HEIGHT, 3).unwrap())
        .unwrap()
}

/// The answers for one batch of the first few pictures.
fn classify_photos(model: &SceneModel, count: usize) -> Vec<Answer> {
    let photos: Vec<_> = (0..count)
        .map(|index| prepare_photo(model, &generate_photo(index)))
        .collect();
    model
        .classify_batch(&photos.iter().collect::<Vec<_>>())
        .unwrap()
}

#[track_caller]
fn assert_close(actual: f32, expected: f32) {
    assert!(
        (actual - expected).abs() < 1e-3,
        "{actual} is not {expected}"
    );
}

#[track_caller]
fn assert_attribution_is_exact(explanation: &Explanation) {
    let map = explanation.evidence_map(31, 17).unwrap();
    assert_close(
        map.iter().sum::<f32>() + explanation.bias,
        explanation.score,
    );
    for (_, part) in &explanation.parts {
        let total = part.contributions.iter().sum();
        if let Some(patches) = &part.patches {
            assert_close(patches.iter().map(|patch| patch.evidence).sum(), total);
        }
        if let Some(concepts) = &part.concepts {
            assert_close(concepts.evidence.iter().sum(), total);
        }
    }
}

/// The stage of `first`, and after it that of `second`.
fn build_cascade(first: &str, second: &str, cascade_threshold: f64) -> Document {
    let (mut cascade, second) = (open_document(first), open_document(second));
    let stage = second.content["stages"][0].to_string();
    let stage = stage.replace(r#""$tensor":""#, r#""$tensor":"second."#);
    let renamed = |(name, tensor)| (format!("second.{name}"), tensor);
    cascade
        .tensors
        .0
        .extend(second.tensors.0.into_iter().map(renamed));
    let stages = cascade.content["stages"].as_array_mut().unwrap();
    stages[0]["hand_over_below"] = json!(cascade_threshold);
    stages.push(serde_json::from_str(&stage).unwrap());
    Document::from_bytes(&cascade.to_bytes().unwrap()).unwrap()
}

/// Gives cells that depend on its input, and counts its runs. Without channels, it fails.
struct MockNetwork {
    channels: Option<usize>,
    runs: AtomicUsize,
}

impl MockNetwork {
    /// Matches the channel count of the `backbone` fixture.
    fn for_backbone_fixture() -> Arc<Self> {
        let encoders = &open_document("backbone").content["stages"][0]["features"]["encoders"];
        Arc::new(Self {
            channels: Some(encoders[0]["channels"].as_u64().unwrap() as usize),
            runs: 0.into(),
        })
    }
}

impl Networks for MockNetwork {
    fn run(&self, _: &str, input: ImageView) -> veduta::Result<FeatureMap> {
        self.runs.fetch_add(1, Relaxed);
        let failure = || Error::Network(std::io::Error::other("no accelerator").into());
        let shape = [4, 4, self.channels.ok_or_else(failure)?];
        let bytes = input
            .pixels()
            .iter()
            .cycle()
            .step_by(7)
            .take(shape.iter().product());
        Ok(FeatureMap {
            values: bytes.map(|&byte| f32::from(byte) / 255.0).collect(),
            shape,
        })
    }
}

#[test]
fn released_files_open_and_keep_their_identity() {
    let results = std::fs::read_to_string(get_fixture_path("results.json")).unwrap();
    // Python writes a name that is not UTF-8 as a lone surrogate, which is not JSON to serde.
    let results: Value = serde_json::from_str(&results.replace("\\udc", "\\u00")).unwrap();
    let results = results.as_object().unwrap();
    assert!(PRESETS.iter().all(|preset| results.contains_key(*preset)));
    for (name, recorded) in results {
        let opened = open_document(name);
        let reopened = Document::from_bytes(&opened.to_bytes().unwrap()).unwrap();
        assert_eq!(opened.content, reopened.content, "{name}");
        match SceneModel::open(get_fixture_path(&format!("{name}.veduta"))) {
            Ok(model) => assert_eq!(model.identity(), recorded["digest"], "{name}"),
            Err(Error::WrongKind { .. }) => assert!(recorded["scores"].is_null(), "{name}"),
            Err(error) => panic!("{name} {error}"),
        }
    }
}

#[test]
fn classify_batch_equals_classify() {
    for preset in PRESETS {
        let model = load_model(&open_document(preset));
        assert!(classify_photos(&model, 0).is_empty());
        for (index, together) in classify_photos(&model, 3).into_iter().enumerate() {
            let single = model
                .classify(&prepare_photo(&model, &generate_photo(index)))
                .unwrap();
            // Some of the models know only the first two kinds.
            assert!(
                single.class == index || index == model.classes().len(),
                "{preset}"
            );
            assert_eq!(
                (together.scores, together.probabilities, together.doubt),
                (single.scores, single.probabilities, single.doubt),
                "{preset}"
            );
        }
    }
}

#[test]
fn scores_agree_across_instruction_sets() {
    for preset in PRESETS {
        let expected = classify_photos(&load_model(&open_document(preset)), 2);
        for level in isa::detect_levels() {
            // Weights are packed as a model opens, so that is done on each set too.
            let actual = isa::with_level(level, || {
                classify_photos(&load_model(&open_document(preset)), 2)
            });
            for (actual, expected) in actual.iter().zip(&expected) {
                assert_eq!(actual.class, expected.class);
                for (actual, expected) in actual.scores.iter().zip(&expected.scores) {
                    let set = isa::get_level_name(level);
                    assert!(
                        (actual - expected).abs() < 1e-3,
                        "{preset} on {set}: {actual} and {expected}"
                    );
                }
            }
        }
    }
}

#[test]
fn explanations_sum_to_their_scores() {
    for preset in PRESETS.into_iter().chain(["every-encoder"]) {
        let model = load_model(&open_document(preset));
        let photo = prepare_photo(&model, &generate_photo(1));
        let Answer { class, scores, .. } = model.classify(&photo).unwrap();
        for (class, versus, score) in [
            (None, None, scores[class]),
            (Some(0), Some(1), scores[0] - scores[1]),
        ] {
            let explanation = model.explain(&photo, class, versus).unwrap();
            assert_close(explanation.score, score);
            assert_attribution_is_exact(&explanation);
        }
        let count = scores.len();
        let error = model.explain(&photo, None, Some(count)).unwrap_err();
        assert_eq!(error.to_string(), format!("there are only {count} classes"));
    }
}

#[test]
fn cascade_defers_exactly_the_uncertain_photos() {
    const COUNT: usize = 12;
    let mut first_stage = open_document("concepts");
    // At its expected temperature it is equally sure of all these pictures.
    let raise_temperature = |document: &mut Document| {
        document.content["stages"][0]["calibration"]["inverse_temperature"] = json!(1.0)
    };
    raise_temperature(&mut first_stage);
    let single = [
        load_model(&first_stage),
        load_model(&open_document("every-encoder")),
    ];
    let expected = single.each_ref().map(|model| classify_photos(model, COUNT));
    let is_familiar = |answer: &&Answer| answer.doubt != Some(Doubt::Unfamiliar);
    let mut confidences: Vec<_> = expected[0]
        .iter()
        .filter(is_familiar)
        .map(Answer::confidence)
        .collect();
    confidences.sort_by(f64::total_cmp);
    let threshold = confidences[confidences.len() / 2];
    assert!(confidences[0] < threshold);

    let mut cascade = build_cascade("concepts", "every-encoder", threshold);
    raise_temperature(&mut cascade);
    let cascade = load_model(&cascade);
    for (index, answer) in classify_photos(&cascade, COUNT).into_iter().enumerate() {
        let first = &expected[0][index];
        let stage = usize::from(!is_familiar(&first) || first.confidence() < threshold);
        assert_eq!(
            (answer.stage, &answer.scores),
            (stage, &expected[stage][index].scores)
        );

        let photo = prepare_photo(&cascade, &generate_photo(index));
        let [explanation, expected] =
            [&cascade, &single[stage]].map(|model| model.explain(&photo, None, None).unwrap());
        assert_eq!(
            (
                explanation.answer.stage,
                explanation.score,
                explanation.bias
            ),
            (stage, expected.score, expected.bias)
        );
        assert_eq!(
            explanation.evidence_map(8, 8).unwrap(),
            expected.evidence_map(8, 8).unwrap()
        );
    }
}

#[test]
fn cascade_defers_an_ood_photo_at_any_confidence() {
    let mut cascade = build_cascade("concepts", "every-encoder", 0.0);
    let floors = &cascade.content["stages"][0]["novelty"]["floors"]["$tensor"];
    let floors = floors.as_str().unwrap().to_owned();
    for (floor, stage) in [(f32::MIN, 0), (f32::MAX, 1)] {
        cascade
            .tensors
            .0
            .insert(floors.clone(), Tensor::new(&[floor; 2], &[2]));
        assert_eq!(classify_photos(&load_model(&cascade), 1)[0].stage, stage);
    }
}

#[test]
fn stages_must_share_their_preprocessing() {
    let error = SceneModel::from_document(&build_cascade("fast", "default", 0.5))
        .err()
        .unwrap();
    assert!(error.to_string().contains("one preprocessing"));
}

#[test]
fn pixels_in_an_ignored_region_do_not_matter() {
    let mut masked = open_document("default");
    masked.content["stages"][0]["features"]["preprocessing"]["ignore"] =
        json!([[0.5, 0.75, 1.0, 1.0]]);
    let (plain, masked) = (load_model(&open_document("default")), load_model(&masked));
    let add_watermark = |left: usize, top: usize| {
        let mut pixels = generate_photo(0);
        for row in pixels.chunks_mut(3 * WIDTH).skip(top) {
            row[3 * left..].iter_mut().for_each(|byte| *byte = !*byte);
        }
        pixels
    };
    let scores = |model: &SceneModel, pixels: &[u8]| {
        model
            .classify(&prepare_photo(model, pixels))
            .unwrap()
            .scores
    };
    let (left, top) = (WIDTH / 2, 3 * HEIGHT / 4);
    let expected = scores(&masked, &generate_photo(0));
    assert_eq!(scores(&masked, &add_watermark(left, top)), expected);
    assert_ne!(scores(&masked, &add_watermark(left - 1, top)), expected);
    assert_ne!(scores(&masked, &add_watermark(left, top - 1)), expected);
    assert_ne!(
        scores(&plain, &add_watermark(left, top)),
        scores(&plain, &generate_photo(0))
    );
}

#[test]
fn class_offsets_move_scores_and_bias_but_not_evidence() {
    let (offsets, mut shifted) = ([-0.25f32, 5.0], open_document("fast"));
    shifted
        .tensors
        .0
        .insert("offsets".into(), Tensor::new(&offsets, &[2]));
    shifted.content["stages"][0]["head"]["offsets"] = json!({"$tensor": "offsets"});
    let models = [load_model(&open_document("fast")), load_model(&shifted)];
    let photo = prepare_photo(&models[0], &generate_photo(0));
    for (class, offset) in offsets.into_iter().enumerate() {
        let [before, after] = models
            .each_ref()
            .map(|model| model.explain(&photo, Some(class), None).unwrap());
        assert_eq!((before.answer.class, after.answer.class), (0, 1));
        assert_close(
            after.answer.scores[class],
            before.answer.scores[class] + offset,
        );
        assert_close(after.bias, before.bias + offset);
        assert_eq!(
            after.evidence_map(8, 8).unwrap(),
            before.evidence_map(8, 8).unwrap()
        );
        assert_attribution_is_exact(&after);
    }
}

#[test]
fn network_runs_once_per_photo() {
    let (model, network) = (
        load_model(&open_document("backbone")),
        MockNetwork::for_backbone_fixture(),
    );
    let photo = prepare_photo(&model, &generate_photo(0)).with_networks(network.clone());
    let answer = model.classify(&photo).unwrap();
    let explanation = model.explain(&photo, None, None).unwrap();
    assert_close(explanation.score, answer.scores[answer.class]);
    assert_attribution_is_exact(&explanation);
    assert!(
        explanation
            .parts
            .iter()
            .any(|(family, _)| *family == "network")
    );
    assert_eq!(network.runs.load(Relaxed), 1);
}

#[test]
fn network_does_not_run_if_an_earlier_stage_predicts() {
    for (cascade_threshold, runs) in [(0.0, 0), (1.1, 1)] {
        let model = load_model(&build_cascade("default", "backbone", cascade_threshold));
        let network = MockNetwork::for_backbone_fixture();
        let photo = prepare_photo(&model, &generate_photo(6)).with_networks(network.clone());
        let stage = model.classify(&photo).unwrap().stage;
        assert_eq!((stage, network.runs.load(Relaxed)), (runs, runs));
    }
}

#[test]
fn missing_failing_or_mismatched_network_is_an_error() {
    let model = load_model(&open_document("backbone"));
    let photo = || prepare_photo(&model, &generate_photo(0));
    let with = |channels| {
        photo().with_networks(Arc::new(MockNetwork {
            channels,
            runs: 0.into(),
        }))
    };
    let missing = model.classify(&photo()).unwrap_err();
    assert!(missing.to_string().contains("with_networks"));
    let Err(Error::Network(expected)) = model.classify(&with(None)) else {
        panic!("the network's error was lost");
    };
    assert_eq!(
        expected.downcast::<std::io::Error>().unwrap().to_string(),
        "no accelerator"
    );
    for channels in [0, 1] {
        assert!(matches!(
            model.classify(&with(Some(channels))),
            Err(Error::Invalid(_))
        ));
    }
}
