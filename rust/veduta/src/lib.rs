//! Runs a veduta scene model: opens its file, classifies pixels, and gives the exact evidence.
//!
//! ```
//! use veduta::{ImageView, SceneModel};
//!
//! # let path = "../../tests/compatibility/formats/1/default.veduta";
//! let model = SceneModel::open(path)?;
//! // Upright RGB bytes, row by row: here, bars.
//! let pixels: Vec<u8> = (0..120 * 90)
//!     .flat_map(|index| if index % 120 / 8 % 2 == 0 { [170, 136, 102] } else { [70, 56, 42] })
//!     .collect();
//! let photo = model.prepare(ImageView::new(&pixels, 120, 90, 3)?)?;
//!
//! let answer = model.classify(&photo)?;
//! assert_eq!(model.classes()[answer.class], "bars");
//!
//! let why = model.explain(&photo, None, None)?;
//! let evidence: f32 = why.evidence_map(120, 90)?.iter().sum();
//! assert!((evidence + why.bias - why.score).abs() < 1e-3);
//! # Ok::<(), veduta::Error>(())
//! ```
//!
//! The flow is one way, and evidence goes back along it:
//!
//! ```text
//! pixels → Photo → cell grids → encoders → one vector → linear head → calibration → Answer
//! ```
//!
//! A model is one or more such [`Stage`]s, cheapest first. Each predicts, or defers to the next. A
//! [`RegionModel`] does semantic segmentation instead.
//!
//! The caller decodes photos (`examples/classify.rs` shows how), spreads them over threads, and runs
//! any pretrained network that the model uses (see [`Networks`]). Every call but [`tiling`]'s works on the calling
//! thread, with the best instruction set that the CPU has. [`schema`] defines the file format.

mod assembly;
pub mod embedding;
pub mod encoders;
mod error;
mod extractor;
pub mod file;
mod head;
mod model;
pub mod ood;
mod photo;
mod regions;
pub mod schema;
mod stage;
pub mod tiling;

pub use assembly::{CalibrationParameters, HeadParameters, OodParameters, TrainingRecord};
pub use embedding::Embedding;
pub use error::{Error, Result};
pub use extractor::FeatureExtractor;
pub use model::{Explanation, SceneModel};
pub use photo::{FeatureMap, Networks, Photo};
pub use regions::{RegionModel, Regions};
pub use stage::{Answer, Doubt, Stage};
pub use veduta_image::ImageView;
