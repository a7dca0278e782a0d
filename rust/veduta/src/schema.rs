//! The schema of format 2. These types define the file format; `#[serde(rename)]` gives a key that
//! differs from its field's name.
//!
//! In JSON, `$type` names a variant, and `{"$tensor": name}` one of the file's arrays, which are f32
//! unless they say otherwise. No array is padded for any CPU. Text that is not UTF-8, such as a class
//! named after a directory, is `{"$bytes": [...]}`.
//!
//! The format grows without a new version, by a field that may be absent or by a variant: a new
//! encoder, a new out-of-distribution test, a new kind of model. Older files then open as they are, and older
//! releases say that they need upgrading. A change of meaning needs a new version and a migration,
//! and the way in which each kind of cell is computed is part of the meaning.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use serde::Deserialize;
use serde_json::{Map, Value};

/// A reference to one of the file's tensors.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TensorName {
    /// The tensor's name in the safetensors header.
    #[serde(rename = "$tensor")]
    pub name: String,
}

/// The root of a file's content.
#[derive(Debug, Deserialize)]
#[serde(tag = "$type")]
pub enum Content {
    /// A scene classifier.
    #[serde(rename = "scene model")]
    SceneModel(SceneModel),
    /// An unsupervised model that labels grid sectors with background concepts.
    #[serde(rename = "concept model")]
    ConceptModel(ConceptModel),
    /// A contour detector.
    #[serde(rename = "contour model")]
    ContourModel(ContourModel),
    /// A semantic segmentation model.
    #[serde(rename = "region model")]
    RegionModel(Box<RegionModel>),
    /// A similarity search index.
    #[serde(rename = "scene index")]
    SceneIndex(Box<SceneIndex>),
    /// A cached pretrained network. Its fields may change in any release.
    #[serde(rename = "network")]
    CachedNetwork(Map<String, Value>),
}

/// A scene classifier.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SceneModel {
    /// A SHA-256 that is fixed when the model is made.
    pub identity: String,
    /// Text, numbers or booleans, in the order of the scores.
    pub classes: Vec<Value>,
    /// The cascade, cheapest stage first. All stages have the same preprocessing.
    pub stages: Vec<Stage>,
    /// The training provenance, which inference does not use.
    pub training: Training,
}

/// A complete classifier, which predicts or defers to the next stage.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    /// Maps pixels to a feature vector.
    #[serde(rename = "features")]
    pub extractor: FeatureExtractor,
    /// Maps the feature vector to one score per class.
    pub head: Head,
    /// Maps the scores to probabilities.
    pub calibration: Calibration,
    /// The out-of-distribution test.
    #[serde(rename = "novelty")]
    pub ood_detector: OodDetector,
    /// The background class, for photos that belong to no class.
    pub background: Option<Background>,
    /// Classes that earlier stages were not trained on. Their predictions are always uncertain.
    #[serde(default, rename = "untaught")]
    pub unseen_classes: Vec<usize>,
    /// A photo is deferred if its confidence is below this, or it is OOD or background.
    #[serde(default, rename = "hand_over_below")]
    pub cascade_threshold: f64,
}

/// scores = weights · vector + biases + offsets.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Head {
    /// (classes, features): f32, or i8 if there are `scales`.
    pub weights: TensorName,
    /// (classes, blocks): the quantisation scale of each block of 256 weights.
    #[serde(rename = "steps")]
    pub scales: Option<TensorName>,
    /// (classes).
    pub biases: TensorName,
    /// (classes): the calibration's correction for class imbalance.
    pub offsets: Option<TensorName>,
}

/// A photo fits no class if weights · vector + bias is above every class's score.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Background {
    /// (features).
    pub weights: TensorName,
    /// The background class's bias.
    pub bias: f32,
}

/// probabilities = softmax(inverse_temperature · scores).
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    /// 1/T.
    pub inverse_temperature: f64,
    /// Under this probability, an answer is a close call.
    pub min_confidence: f64,
    /// A photo is blank if [`measure_structure`](crate::Photo::measure_structure) is at most this.
    pub min_structure: f32,
}

/// A test of whether a photo is out of distribution.
#[derive(Debug, Deserialize)]
#[serde(tag = "$type", deny_unknown_fields)]
pub enum OodDetector {
    /// A photo is OOD if any encoder's dot product with the mean vector is below its threshold.
    #[serde(rename = "mean similarity")]
    MeanSimilarity {
        /// (features): the mean training vector.
        #[serde(rename = "mean")]
        feature_mean: TensorName,
        /// (encoders).
        #[serde(rename = "floors")]
        thresholds: TensorName,
    },
    /// See [`ood`](crate::ood).
    #[serde(rename = "familiarity")]
    InDistributionScore {
        /// (features): the mean training vector.
        #[serde(rename = "mean")]
        feature_mean: TensorName,
        /// (encoders): the centre of each encoder's similarity to the mean vector.
        centres: TensorName,
        /// (encoders): the spread of that similarity.
        spreads: TensorName,
        /// The spread of the top score.
        score_spread: f32,
        /// (classes).
        #[serde(rename = "floors")]
        thresholds: TensorName,
    },
}

/// The record of a model's training. It holds no pixels, paths or descriptors of single photos.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Training {
    /// Settings and metrics, for display.
    pub record: Map<String, Value>,
    /// u8 (photos, 16): the start of each photo's SHA-256.
    pub digests: TensorName,
    /// i32 (photos): the class that a person gave each, or −1 for a pseudo-label.
    pub labels: Option<TensorName>,
}

/// A preprocessing, and the encoders that share it. Their vectors are concatenated.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FeatureExtractor {
    /// How a photo is prepared.
    pub preprocessing: Preprocessing,
    /// The networks whose cells the encoders read, by name.
    #[serde(default)]
    pub networks: BTreeMap<String, Network>,
    /// The encoders, of which there is at least one.
    pub encoders: Vec<Encoder>,
}

/// How every photo is resized before encoding. The whole frame is always kept.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Preprocessing {
    /// Pixels at the working size.
    pub area: usize,
    /// Whether smaller photos are enlarged to that.
    pub enlarge: bool,
    /// The number of pyramid levels.
    pub levels: usize,
    /// The number of levels per halving of the side length.
    pub per_octave: usize,
    /// Whether each level is the 2×2 means of the one before.
    #[serde(default)]
    pub halving: bool,
    /// Whether a decoder may stop at `area`, or at two thirds of it with a JPEG's block means. If not,
    /// it may stop at twice `area`.
    #[serde(default)]
    pub draft: bool,
    /// The width and height of a network's input that is resampled from the photo itself, and not
    /// from the working size.
    pub network_input: Option<[u16; 2]>,
    /// Whether the levels keep their colour, for HOG.
    pub colour_gradients: bool,
    /// Whether every photo is converted to grey.
    pub grey: bool,
    /// Boxes that are blanked: left, top, right and bottom, in fractions of the upright photo.
    #[serde(default)]
    pub ignore: Vec<[f32; 4]>,
    /// The sample value that a decoder scales to 255 in a photo of more than 8 bits that does not
    /// declare its depth. If `None`, it is estimated from each photo.
    pub white_level: Option<NonZeroU16>,
}

/// A pretrained network, which the caller runs. Its input is (RGB in [0, 1] − mean) / deviation.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    /// u8: a whole ONNX file.
    pub graph: TensorName,
    /// The mean of each of the red, green and blue channels.
    pub mean: [f32; 3],
    /// The standard deviation of each channel.
    pub deviation: [f32; 3],
    /// Whether its output is a feature map with channels last, or tokens with channels first.
    #[serde(default)]
    pub transposed: bool,
}

/// A source of cell grids.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(tag = "$type", rename_all = "lowercase", deny_unknown_fields)]
pub enum Cells {
    /// A grid for each of some levels of the pyramid.
    Pixels {
        /// The type of feature.
        kind: PixelKind,
        /// The indices of the pyramid levels.
        levels: Vec<usize>,
        /// The side of a cell in pixels. Only HOG uses it.
        cell_size: usize,
        /// For HOG, the noise level of the gradient, in grey levels.
        noise: f32,
    },
    /// One grid of the square roots of histograms.
    Sectors(Sectors),
    /// One grid of the signed square roots of a network's features.
    Network {
        /// The network's key in [`FeatureExtractor::networks`].
        name: String,
        /// Its input's width and height.
        size: [u16; 2],
    },
}

/// The cells of `veduta_image`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum PixelKind {
    /// Felzenszwalb's HOG.
    Hog,
    /// Dense SIFT-like cells.
    Gradients,
    /// Second differences.
    Ridges,
    /// Soft local binary patterns.
    Patterns,
    /// Moments of opponent colours.
    Colours,
    /// Gradients of opponent colours.
    #[serde(rename = "colour gradients")]
    ColourGradients,
}

/// Histograms of hue, saturation and value, and then of gradients, on a square grid.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Sectors {
    /// Sectors along each side.
    pub side: usize,
    /// The numbers of hues, saturations and values.
    pub bins: [usize; 3],
    /// The total of those three histograms.
    pub colour_weight: f32,
    /// The levels of the pyramid that give a gradient histogram, which sums to one.
    pub texture_levels: Vec<usize>,
}

/// A fitted encoder. Each is explained in its module of [`encoders`](crate::encoders).
#[derive(Debug, Deserialize)]
#[serde(tag = "$type")]
pub enum Encoder {
    /// Improved Fisher vectors.
    #[serde(rename = "fisher vectors")]
    FisherVectors(FisherVectors),
    /// Discriminative patches.
    #[serde(rename = "patches")]
    Patches(Patches),
    /// Soft labels of background concepts, with layout.
    #[serde(rename = "soft concepts")]
    SoftConcepts(SoftConcepts),
    /// The concept quadtree.
    #[serde(rename = "concept tree")]
    ConceptTree(ConceptTree),
    /// One SVM a concept.
    #[serde(rename = "concept svms")]
    ConceptSvms(ConceptSvms),
    /// Global average pooling.
    #[serde(rename = "mean cells")]
    MeanCells(MeanCells),
    /// A network's own pooling head.
    #[serde(rename = "attention pooling")]
    AttentionPooling(Box<AttentionPooling>),
}

/// The map from windows to descriptors; see `veduta_image::Projection`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Projection {
    /// (values in a window, dimensions).
    pub weights: TensorName,
    /// (3, dimensions): the constant, and the terms in x and y.
    pub offsets: TensorName,
    /// The number of trailing dimensions that mirroring negates.
    pub odd_length: usize,
    /// If present, a window x is first divided by √(‖x‖² + `contrast_floor`).
    pub contrast_floor: Option<f32>,
}

/// Diagonal Gaussians; see `veduta_mixture::Mixture`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mixture {
    /// (components).
    pub weights: TensorName,
    /// (components, dimensions).
    pub means: TensorName,
    /// (components, dimensions).
    pub deviations: TensorName,
    /// Present in an occluded background model.
    pub occlusion: Option<Occlusion>,
}

/// Peculiarity maps, and the foreground class.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Occlusion {
    /// (components, dimensions).
    pub peculiarity: TensorName,
    /// (dimensions).
    pub means: TensorName,
    /// (dimensions).
    pub deviations: TensorName,
}

/// See [`encoders::fisher`](crate::encoders::fisher).
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FisherVectors {
    /// The feature map that the windows slide over.
    pub cells: Cells,
    /// The side of a window, in cells.
    pub window: usize,
    /// The distance between adjacent windows, in cells.
    pub stride: usize,
    /// The number of horizontal bands.
    pub bands: usize,
    /// The squared length of a band's vector over that of the whole photo's, if they differ.
    pub band_weight: Option<f32>,
    /// The PCA projection from windows to descriptors.
    pub projection: Projection,
    /// The Gaussian mixture over descriptors.
    pub mixture: Mixture,
}

/// See [`encoders::patches`](crate::encoders::patches).
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Patches {
    /// The feature map that the windows slide over.
    pub cells: Cells,
    /// The side of a window, in cells.
    pub window: usize,
    /// If absent, the detectors score raw windows.
    pub whitening: Option<Whitening>,
    /// (detectors, dimensions), by class and best first.
    pub detectors: TensorName,
    /// i32 (detectors): the class that each was learnt for.
    pub classes: TensorName,
    /// i32 (detectors, examples): the training photos that each was learnt from, then −1.
    pub example_photos: TensorName,
    /// (detectors, examples, 4): the boxes in those, in fractions of the photo.
    pub example_boxes: TensorName,
    /// Maps each detector's window scores to features.
    pub pooling: Pooling,
}

/// A window is projected to d, and divided by √(‖d‖² + norm_floor).
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Whitening {
    /// The PCA projection, scaled to about unit variance per dimension.
    pub projection: Projection,
    /// Keeps a nearly blank window from matching anything.
    pub norm_floor: f32,
}

/// How a detector's scores over a photo are pooled.
#[derive(Debug, Deserialize)]
#[serde(tag = "$type", rename_all = "lowercase", deny_unknown_fields)]
pub enum Pooling {
    /// By their excess over a threshold, in the whole photo and in each band.
    Excess {
        /// The score at which a window starts to count.
        threshold: f32,
        /// The number of horizontal bands.
        bands: usize,
    },
    /// By their maximum, with score normalisation.
    Max {
        /// (detectors): the mean of each detector's maximum score.
        means: TensorName,
        /// (detectors): its standard deviation.
        deviations: TensorName,
    },
}

/// See [`encoders::soft_concepts`](crate::encoders::soft_concepts).
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SoftConcepts {
    /// A feature map with a single grid.
    pub cells: Cells,
    /// A PCA projection, for cells with many channels.
    pub projection: Option<Projection>,
    /// The mixture, with one prototype per concept.
    pub mixture: Mixture,
    /// The temperature of the posteriors.
    pub temperature: f32,
    /// The log-density at which a sector's weight is ½.
    #[serde(rename = "doubt")]
    pub outlier_threshold: f32,
    /// The width of the sigmoid around that log-density.
    #[serde(rename = "doubt_width")]
    pub outlier_width: f32,
    /// The number of overlapping horizontal bands.
    pub bands: usize,
    /// One name per concept, or empty if the concepts are unnamed.
    #[serde(default)]
    pub names: Vec<String>,
}

/// See `veduta_mixture::Quadtree`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConceptTree {
    /// Sectors, on the finest grid.
    pub cells: Cells,
    /// The levels, coarsest first.
    pub levels: Vec<TreeLevel>,
    /// Whether each bin is used in distances.
    #[serde(rename = "varying")]
    pub varying_bins: Vec<bool>,
    /// A sector nearer than this to a prototype is not subdivided.
    pub tau: f32,
    /// One name per concept, or empty if the concepts are unnamed.
    #[serde(default)]
    pub names: Vec<String>,
}

/// One level of a concept tree.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TreeLevel {
    /// The level's occluded background model.
    pub mixture: Mixture,
    /// i32: the prototypes that became concepts.
    #[serde(rename = "kept")]
    pub concept_prototypes: TensorName,
}

/// See [`encoders::concept_svms`](crate::encoders::concept_svms).
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConceptSvms {
    /// Sectors.
    pub cells: Cells,
    /// (support vectors, bins).
    pub support: TensorName,
    /// (support vectors, concepts).
    pub duals: TensorName,
    /// (concepts).
    pub biases: TensorName,
    /// γ in the RBF kernel.
    pub gamma: f32,
    /// One name per concept, or empty if the concepts are unnamed.
    #[serde(default)]
    pub names: Vec<String>,
}

/// See [`encoders::mean_cells`](crate::encoders::mean_cells).
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MeanCells {
    /// A feature map with a single grid.
    pub cells: Cells,
    /// The number of channels per cell.
    pub channels: usize,
}

/// See [`encoders::attention`](crate::encoders::attention).
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttentionPooling {
    /// A network's feature map.
    pub cells: Cells,
    /// (heads, channels): each head's query, times the keys' weights and their scale.
    pub queries: TensorName,
    /// The value projection of all heads.
    pub values: Affine,
    /// The output projection.
    pub output: Affine,
    /// The MLP's first layer, applied after layer normalisation.
    pub up: Affine,
    /// The MLP's second layer.
    pub down: Affine,
    /// The constant that layer normalisation adds to the variance.
    pub epsilon: f32,
}

/// weights · x + biases.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Affine {
    /// (outputs, inputs).
    pub weights: TensorName,
    /// (outputs).
    pub biases: TensorName,
}

/// Concepts that were found without labels.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConceptModel {
    /// A SHA-256 that is fixed when the model is made.
    pub identity: String,
    /// An extractor whose only encoder is a concept tree.
    #[serde(rename = "features")]
    pub extractor: FeatureExtractor,
}

/// A model of named regions; see `veduta_segmentation`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegionModel {
    /// A SHA-256 that is fixed when the model is made.
    pub identity: String,
    /// The class names, in the order of their values in a label map.
    pub classes: Vec<String>,
    /// The red, green and blue that each is drawn in.
    pub colours: Vec<[u8; 3]>,
    /// Pixels at the working size.
    pub area: usize,
    /// Whether every photo is converted to grey.
    pub grey: bool,
    /// See [`Preprocessing::white_level`].
    pub white_level: Option<NonZeroU16>,
    /// The network that classifies each cell.
    pub network: RegionNetwork,
    /// The out-of-distribution test.
    #[serde(rename = "novelty")]
    pub ood_detector: RegionOodDetector,
    /// Training settings and metrics, for display.
    pub record: Map<String, Value>,
}

/// See `veduta_segmentation::Network`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegionNetwork {
    /// (inputs): the mean that is subtracted from each input.
    pub centre: TensorName,
    /// (inputs): the factor that is then applied.
    pub scale: TensorName,
    /// For each group of sixteen hidden units, the pooling radii in cells: up, down and sideways.
    #[serde(rename = "reaches")]
    pub pooling_radii: Vec<[u16; 3]>,
    /// (inputs + 1, outputs) each, with the biases last.
    pub layers: Vec<TensorName>,
}

/// See [`RegionModel`](crate::RegionModel). Each array has a value for each hidden unit.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegionOodDetector {
    /// The mean of the training photos' pooled activations.
    pub centre: TensorName,
    /// The weights of the squared distance from `centre`.
    pub scale: TensorName,
    /// A linear term that is positive for known OOD photos.
    pub direction: TensorName,
    /// The score above which a photo is OOD.
    pub threshold: f32,
}

/// A Sketch Tokens forest.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ContourModel {
    /// u8 (tokens, 35, 35): each token's mean patch.
    pub tokens: TensorName,
    /// The forest.
    pub trees: Trees,
    /// The number of trees that a default map evaluates, if not all.
    pub fast_trees: Option<usize>,
    /// Training settings, for display.
    pub record: Map<String, Value>,
}

/// See `veduta_contour::Trees`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trees {
    /// u16 (nodes).
    pub features: TensorName,
    /// i16 (splits).
    pub thresholds: TensorName,
    /// u8 (leaves).
    pub leaf_sizes: TensorName,
    /// u8 (the sum of `leaf_sizes`).
    pub leaf_classes: TensorName,
    /// u8, parallel to `leaf_classes`.
    pub leaf_counts: TensorName,
}

/// A similarity search index.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SceneIndex {
    /// The scene model or concept model that it was built with, if any.
    pub model: Option<Content>,
    /// The feature extractor, unless it is that of the scene model's first stage.
    #[serde(rename = "features")]
    pub extractor: Option<FeatureExtractor>,
    /// Maps a feature vector to an embedding.
    pub embedding: Embedding,
    /// The photos' files.
    pub catalogue: Catalogue,
    /// i8 (photos, dimensions): the embeddings.
    pub vectors: TensorName,
    /// u16 (photos, concepts): the sectors that each concept covers.
    pub concept_sectors: TensorName,
    /// u8 (photos, regions): the area fraction of each region, out of 255.
    pub region_shares: Option<TensorName>,
    /// The columns of `region_shares`. If absent, they are sky, tree, road, grass, water, building,
    /// mountain and foreground.
    pub region_names: Option<Vec<String>>,
    /// u8 (photos): 1 where the photo is out of distribution for the region model, and 2 where
    /// that was not recorded.
    pub region_unfamiliar: Option<TensorName>,
    /// The random seed of the fit.
    pub seed: u64,
}

/// A count sketch, its PCA projection, and smoothing over nearest neighbours.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Embedding {
    /// (features): the signed factors of the count sketch.
    pub gains: TensorName,
    /// (sketch width): the mean sketch.
    pub centre: TensorName,
    /// f16 (sketch width, dimensions).
    pub projection: TensorName,
    /// (sample photos, dimensions): the projected sketches of the fitted sample.
    pub anchors: TensorName,
    /// `anchors`, each smoothed over its neighbours.
    pub neighbourhoods: TensorName,
}

/// The files of an index's photos. Lists are tensors, since a header holds at most 100 MB.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Catalogue {
    /// u8: directories relative to the index's, each terminated by NUL.
    #[serde(rename = "folders")]
    pub directories: TensorName,
    /// u32 (photos): each photo's index in `directories`.
    #[serde(rename = "folder_numbers")]
    pub directory_indices: TensorName,
    /// u8: file names, each terminated by NUL. An in-memory photo's is empty.
    pub names: TensorName,
    /// i64 (photos, 2): each file's size, and its modification time in nanoseconds.
    #[serde(rename = "stamps")]
    pub file_stats: TensorName,
}
