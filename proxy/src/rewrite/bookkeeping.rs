//! The labels and annotations by which deployment tools recognize their own objects. A replica loses them, so
//! that a consumer's tools never take it for one of theirs.

const TRACKING_LABEL_PREFIXES: [&str; 4] = [
    "applyset.kubernetes.io/",
    "argocd.argoproj.io/instance",
    "helm.toolkit.fluxcd.io/",
    "kustomize.toolkit.fluxcd.io/",
];
const ANNOTATION_PREFIXES: [&str; 5] =
    ["applyset.kubernetes.io/", "argocd.argoproj.io/", "helm.sh/", "kubectl.kubernetes.io/", "meta.helm.sh/"];

/// Argo CD can track objects by this label, but it stays, since charts and selectors use it as an ordinary one.
pub const INSTANCE_LABEL: &str = "app.kubernetes.io/instance";
/// The annotations that make Argo CD leave an object alone. One with `INSTANCE_LABEL` gets these values,
/// and any other keeps its own.
pub const ARGO_CD_OPTIONS: [(&str, &str); 2] = [
    ("argocd.argoproj.io/compare-options", "IgnoreExtraneous"),
    ("argocd.argoproj.io/sync-options", "Prune=false,Delete=false"),
];

pub fn is_tracking_label(key: &str) -> bool {
    TRACKING_LABEL_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
}

pub fn is_dropped_annotation(key: &str, has_instance_label: bool) -> bool {
    ANNOTATION_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
        && (has_instance_label || ARGO_CD_OPTIONS.iter().all(|(option, _)| *option != key))
}
