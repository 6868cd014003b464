# The same image as `cargo xtask image` writes, for those who publish with a container engine.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo xtask image --output /tmp/image.tar

FROM scratch
COPY --from=build /source/target/image/root /
ENV PATH=/usr/sbin:/usr/bin
ENTRYPOINT ["/usr/bin/holdfast"]
