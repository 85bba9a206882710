FROM rust:1.95-bookworm AS build
WORKDIR /src

# Build the dependencies in their own layer, which stays cached when only the source changes.
COPY Cargo.toml Cargo.lock ./
COPY proxy/Cargo.toml proxy/
COPY proxy/fuzz/Cargo.toml proxy/fuzz/
COPY loadtest/Cargo.toml loadtest/
RUN mkdir proxy/src loadtest/src && touch proxy/src/lib.rs loadtest/src/main.rs && cargo build --release --locked

COPY proxy/src proxy/src
RUN touch proxy/src/lib.rs && cargo build --release --locked

# Collect the binary, the libraries that it links, and the public CAs for a kubeconfig that names no CA.
# kcp's installers run /kcp-front-proxy.
RUN mkdir image && cp target/release/vwproxy image/ && ln -s vwproxy image/kcp-front-proxy \
    && cp --parents --dereference $(ldd image/vwproxy | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt image/

FROM scratch
COPY --from=build /src/image /
USER 65532:65532
EXPOSE 8443 9090
ENTRYPOINT ["/vwproxy"]
CMD ["serve", "--config", "/etc/vwproxy/config/config.yaml"]
